"""One log format for every process."""

import logging
import os

CHATTY_LIBRARIES = ("asyncio", "filelock", "grpc", "httpcore", "httpx", "httpx2", "PIL", "redis")


def configure_logging(role: str) -> None:
    # gRPC's core reads this when it is imported. Otherwise it prints a line whenever a peer stops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.basicConfig(
        level=logging.INFO,
        format=f"%(asctime)s %(levelname)-7s {role}[{os.getpid()}] %(message)s",
        datefmt="%H:%M:%S",
        force=True,
    )
    for name in CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
