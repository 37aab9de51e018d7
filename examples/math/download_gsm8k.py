"""Fetch GSM8K as a task file. It is by Cobbe et al. (2021), MIT-licensed, at github.com/openai/grade-school-math."""

import argparse
import hashlib
import sys
import urllib.request
from http.client import HTTPException
from pathlib import Path

REVISION = "3101c7d5072418e28b9008a6636bde82a006892c"
URL = f"https://raw.githubusercontent.com/openai/grade-school-math/{REVISION}/grade_school_math/data"
SHA256 = {
    "train": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    "test": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
}


def fetch(split: str, folder: Path | None) -> bytes:
    source = folder / f"{split}.jsonl" if folder else f"{URL}/{split}.jsonl"
    try:
        if isinstance(source, Path):
            data = source.read_bytes()
        else:
            with urllib.request.urlopen(source, timeout=30) as reply:
                data = reply.read()
    except (OSError, HTTPException) as error:
        sys.exit(f"Cannot read {source}: {error}. Give --from a folder that holds GSM8K's {split}.jsonl.")
    if hashlib.sha256(data).hexdigest() != SHA256[split]:
        sys.exit(f"{source} is not GSM8K's {split}.jsonl: its SHA-256 checksum differs. Get a fresh copy.")
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=SHA256, default="test", help="default: %(default)s")
    parser.add_argument("--limit", type=int, metavar="N", help="keep only the first N problems")
    parser.add_argument("--from", dest="folder", type=Path, help="read SPLIT.jsonl from this folder, not the network")
    parser.add_argument("--out", type=Path, help="default: data/gsm8k-SPLIT.jsonl beside this script")
    args = parser.parse_args()
    if args.limit is not None and args.limit < 1:
        parser.error("--limit must be at least 1")
    rows = fetch(args.split, args.folder).splitlines(keepends=True)[: args.limit]
    out = args.out or Path(__file__).parent / "data" / f"gsm8k-{args.split}.jsonl"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(b"".join(rows))
    except OSError as error:
        sys.exit(f"Cannot write {out}: {error}. Choose another place with --out.")
    print(f"Wrote {len(rows)} problems to {out}")


if __name__ == "__main__":
    main()
