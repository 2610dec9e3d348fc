import subprocess
import sys


def test_a_script_of_the_release_reads_its_files_and_prints_the_same(root):
    folder = root / "tests/released"
    command = [sys.executable, folder / "script.py", folder / "files"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed == (folder / "script.txt").read_text()
