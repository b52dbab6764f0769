"""This compares the report's bytes by memory type with sizes that were derived from formulas."""

import sys

from tests.memory.mlp_formulas import CASES, SCALARS, compare


def main():
    worst = 0
    for name in CASES:
        print(f"{name:30}{'on paper':>12}{'reported':>12}")
        for kind, (on_paper, reported) in compare(name).items():
            worst = max(worst, abs(reported - on_paper))
            if on_paper or reported:
                print(f"  {kind:28}{on_paper:12,}{reported:12,}")
    print(f"The largest difference is {worst} bytes.", end=" ")
    print(f"Within {SCALARS}:", "yes" if worst <= SCALARS else "NO")
    return 0 if worst <= SCALARS else 1


if __name__ == "__main__":
    sys.exit(main())
