"""A real S3 server, SeaweedFS, on loopback."""

import json
import subprocess

import s3fs

from tests.harness.tools import tool
from tests.harness.waiting import free_port, wait_for


class S3Server:
    def __init__(self, folder, volume_megabytes=64):
        self._volume_megabytes = volume_megabytes
        self._folder, self._process = folder, None
        self._ports = {
            name: (free_port(), free_port()) for name in ("master", "volume", "filer", "s3")
        }
        endpoint = f"http://127.0.0.1:{self._ports['s3'][0]}"
        self.env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        once = {"retries": {"max_attempts": 0}}
        self.files = s3fs.S3FileSystem(
            key="key",
            secret="secret",
            endpoint_url=endpoint,
            use_listings_cache=False,
            config_kwargs=once,
        )
        self.files.retries = 1
        credentials = [{"accessKey": "key", "secretKey": "secret"}]
        identity = {
            "name": "test",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        # Also two users whose rights end at the prefix team/.
        users = {"team": ["Read", "Write", "List"], "reader": ["Read", "List"]}
        limited = [
            {
                "name": name,
                "credentials": [{"accessKey": name, "secretKey": "secret"}],
                "actions": [f"{action}:runs/team/*" for action in actions],
            }
            for name, actions in users.items()
        ]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "s3.json").write_text(json.dumps({"identities": [identity, *limited]}))

    def start(self):
        command = [tool("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += [
            f"-dir={self._folder}",
            f"-s3.config={self._folder}/s3.json",
            "-s3.port.iceberg=0",
        ]
        command += [f"-master.volumeSizeLimitMB={self._volume_megabytes}", "-volume.max=30"]
        command += ["-volume.minFreeSpace=10MiB"]
        command += ["-master.telemetry=false", "-master.peers=none"]
        for name, (http, grpc) in self._ports.items():
            command += [f"-{name}.port={http}", f"-{name}.port.grpc={grpc}"]
        log = self._folder / "weed.log"
        with log.open("a") as stream:
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdout=stream, stderr=stream
            )
        wait_for(self._takes_writes, "SeaweedFS", 120, lambda: log.read_text()[-3000:])
        return self

    def _takes_writes(self):
        try:
            if not self.files.exists("runs"):
                self.files.mkdir("runs")
            self.files.pipe_file("runs/probe", b"x")
        except Exception:
            return False
        return True

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
