"""Runs a command in a new network namespace, where the interface `slow` delays every packet.

    unshare --net python -m benchmarks.delay MILLISECONDS COMMAND...

It needs root. Packets leave through a TUN device and are written back later, since not every
kernel has netem.
"""

import fcntl
import os
import queue
import struct
import subprocess
import sys
import threading
import time

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_SETUP = """
ip link set lo up
ip address add 10.0.0.1/32 dev slow
ip link set slow up mtu 65000 txqueuelen 10000
echo 1 > /proc/sys/net/ipv4/conf/slow/accept_local
echo 0 > /proc/sys/net/ipv4/conf/slow/rp_filter
echo 0 > /proc/sys/net/ipv4/conf/all/rp_filter
ip route add 10.0.0.1 dev slow table 100
ip rule add priority 10 iif lo to 10.0.0.1 table 100
ip rule add priority 20 table local
ip rule del priority 0
"""


def relay(device, seconds):
    packets = queue.SimpleQueue()

    def take():
        while packet := os.read(device, 65536):
            packets.put((time.monotonic() + seconds, packet))

    threading.Thread(target=take, daemon=True).start()
    while True:
        due, packet = packets.get()
        time.sleep(max(due - time.monotonic(), 0))
        os.write(device, packet)


if __name__ == "__main__":
    if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"):
        sys.exit("This changes the routing rules: start it with `unshare --net`.")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"slow", _IFF_TUN_NO_PI))
    subprocess.run(["sh", "-ec", _SETUP], check=True)
    threading.Thread(target=relay, args=(device, float(sys.argv[1]) / 1000), daemon=True).start()
    sys.exit(subprocess.call(sys.argv[2:], env=os.environ | {"GLOO_SOCKET_IFNAME": "slow"}))
