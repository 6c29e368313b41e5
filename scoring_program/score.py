"""Usage: python score.py INPUT OUTPUT, or score.py REFERENCE PREDICTIONS OUTPUT"""

import sys
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT_DIRECTORY))  # so that a checkout works without an install

if __name__ == "__main__":
    from pgdl_gan.competition.scoring import main
    from pgdl_gan.portable.errors import exit_on_error

    with exit_on_error():
        main(sys.argv[1:], ROOT_DIRECTORY)
