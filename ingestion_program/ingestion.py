"""Usage: python ingestion.py INPUT OUTPUT INGESTION_DIR SUBMISSION_DIR"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # so that a checkout works without an install

if __name__ == "__main__":
    from pgdl_gan.competition.ingestion import main
    from pgdl_gan.portable.errors import exit_on_error

    with exit_on_error():
        main(sys.argv[1:], HERE.parent)
