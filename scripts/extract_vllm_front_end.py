"""Take vLLM's HTTP front end, vllm-rs, out of its wheel. Usage: extract_vllm_front_end.py VERSION FILE"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main(version, target):
    if sys.platform != "linux":
        print("vLLM has wheels for Linux only, so the tests of its front end will be skipped.")
        return
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, f"vllm=={version}"], check=True)
        [wheel] = Path(folder).glob("*.whl")
        with zipfile.ZipFile(wheel) as files:
            target.write_bytes(files.read("vllm/vllm-rs"))
    target.chmod(0o755)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
