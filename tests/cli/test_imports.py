"""Commands that evaluate no model start quickly, because they import no framework."""

from helpers import run_python

SCRIPT = """
import sys
from pgdl_gan.cli.main import main

def check_command(forbidden_modules, *arguments):
    main(arguments, standalone_mode=False)
    imported_modules = set(forbidden_modules.split()) & set(sys.modules)
    assert not imported_modules, (arguments, imported_modules)

root, entry, output = sys.argv[1:]
frameworks = "tensorflow keras jax torch sklearn scipy pandas matplotlib"
for command in ([], ["run"], ["cache", "import"]):
    check_command(frameworks + " numpy", *command, "--help")
check_command(frameworks, "score", f"{root}/data", f"{root}/out", output)
for command in (["list"], ["show", entry], *[["export", "--out", f"{output}/sets.zip"]] * 2):
    check_command(frameworks, "cache", *command, "--cache", f"{root}/cache")
"""


def test_help_score_and_cache_list_show_and_export_import_no_framework(trained, tmp_path):
    entry = next((trained / "cache").glob("[!.]*-*s")).name
    stdout, _ = run_python("-c", SCRIPT, trained, entry, tmp_path)
    assert all(text in stdout for text in ("bundle", "Average CMI", "3 classes", "Recipe:", "sets.zip"))
