"""python -m bench.real_logs CLONES [learn|score] prints a Markdown table. CLONES holds clones named OWNER+REPO."""

import sys
from pathlib import Path

from bench.real_logs import labels_of, misses, read_log, score, table
from jobtape._diagnosis import rules


def main():
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["learn"], ["score"]):
        sys.exit(__doc__)
    clones, part = Path(sys.argv[1]), "".join(sys.argv[2:]) or "learn"
    rulebooks, labels = (rules.load_built_in(), rules.load_general()), labels_of(part)
    results = [score(one, data, *rulebooks) for one in labels if (data := read_log(clones, one)) is not None]
    if len(results) < len(labels):
        print(f"{len(labels) - len(results)} of the {len(labels)} logs are not in {clones}", file=sys.stderr)
    print(*table(results), sep="\n")
    if part == "learn":
        print("", *misses(results), sep="\n")


main()
