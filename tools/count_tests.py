"""Prints "N passed, N failed" for a `bazel test` run, counting test cases rather than targets.

Usage: count_tests.py BUILD_EVENT_JSON_FILE BAZEL_EXIT_CODE
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_target(result: dict[str, Any]) -> Counter[str]:
    """Counts the cases of one test target. A crash, which leaves no failed case behind, is one failure."""
    counts: Counter[str] = Counter()
    for output in result.get("testActionOutput", []):
        if output["name"] != "test.xml":
            continue
        # A failure's message may quote bytes that are not text.
        report = Path(unquote(urlparse(output["uri"]).path)).read_text(encoding="ascii", errors="replace")
        for case in ElementTree.fromstring(report).iter("testcase"):
            tags = {child.tag for child in case}
            if tags & {"failure", "error"}:
                counts["failed"] += 1
            else:
                counts["skipped" if "skipped" in tags else "passed"] += 1
    if result["status"] != "PASSED":
        counts["failed"] = max(counts["failed"], 1)
    return counts


def main() -> int:
    counts: Counter[str] = Counter()
    for line in Path(sys.argv[1]).read_text().splitlines():
        event = json.loads(line)
        if "testResult" in event:
            counts += count_target(event["testResult"])
        elif event.get("aborted", {}).get("reason") == "SKIPPED":
            continue  # It needs another configuration, such as --config=cuda.
        elif "targetCompleted" in event["id"] and not event.get("completed", {}).get("success"):
            counts["failed"] += 1  # It did not build.
    if int(sys.argv[2]) != 0:
        counts["failed"] = max(counts["failed"], 1)
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {counts['failed']} failed{skipped}")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
