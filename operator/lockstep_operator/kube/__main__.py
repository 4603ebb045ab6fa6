import asyncio
import logging
import sys

from kubernetes.aio.config import ConfigException

from lockstep_operator.kube import settings
from lockstep_operator.kube.lease import LeaseLost
from lockstep_operator.kube.operator import Operator


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("lockstep_operator").setLevel(logging.INFO)
    # The API server stores JSON up to 10,000 levels deep, and one such job is in every listing.
    sys.setrecursionlimit(40_000)
    try:
        asyncio.run(Operator(settings.parse(sys.argv[1:])).run())
    except LeaseLost as loss:
        sys.exit(str(loss))
    except ConfigException as error:
        sys.exit(f"cannot reach a cluster ({error}): run in a pod, or pass --kubeconfig")


if __name__ == "__main__":
    main()
