"""A real S3-compatible server, SeaweedFS, on loopback."""

import json
import os
import shutil
import subprocess
from contextlib import suppress

import pyarrow.fs
import pytest

from tests.support.processes import eventually
from tests.support.servers import Restartable, free_port

# Without the last, the AWS SDK would ask a cloud's metadata address for its region.
ENVIRONMENT = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "s3-secret", "AWS_EC2_METADATA_DISABLED": "true"}


class S3Process(Restartable):
    def __init__(self, folder):
        if not (weed := shutil.which(os.environ.get("ROLLYARD_TEST_WEED", "weed"))):
            pytest.skip("needs SeaweedFS: put `weed` on PATH, or name it in ROLLYARD_TEST_WEED")
        keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        flags = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1"}
        flags |= {"s3.config": folder / "s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
        flags |= {"master.volumeSizeLimitMB": 16, "volume.max": 50, "master.raftHashicorp": "true"}
        self._command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        self._folder = folder
        self.url = f"s3://runs/archive?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{ports['s3.port']}"

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self._folder, stderr=subprocess.DEVNULL)
        eventually(self._has_bucket, seconds=90)

    def _has_bucket(self):
        with suppress(OSError):
            system, _ = pyarrow.fs.FileSystem.from_uri(self.url + "&allow_bucket_creation=true")
            system.create_dir("runs/archive")
            return True
