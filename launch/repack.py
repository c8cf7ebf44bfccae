"""Makes a wheel of the installed meshtrain, in the folder given.

With no checkout there is nothing to build from, and the workers may be unable to reach the URL
that it was installed from. This gives them the very code that is installed here.
"""

import csv
import importlib.metadata
import io
import pathlib
import sys
import zipfile

_INSTALLERS_FILES = ("INSTALLER", "RECORD", "REQUESTED", "direct_url.json", "uv_cache.json")


def repack(folder: pathlib.Path) -> None:
    installed = importlib.metadata.distribution("meshtrain")
    name = f"meshtrain-{installed.version}"
    record = io.StringIO()
    rows = csv.writer(record)
    with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in installed.files or ():
            if file.parts[0] == ".." or file.suffix == ".pyc" or file.name in _INSTALLERS_FILES:
                continue
            wheel.writestr(str(file), file.read_binary())
            digest = f"{file.hash.mode}={file.hash.value}" if file.hash else ""
            rows.writerow([file, digest, file.size])
        rows.writerow([f"{name}.dist-info/RECORD", "", ""])
        wheel.writestr(f"{name}.dist-info/RECORD", record.getvalue())


if __name__ == "__main__":
    repack(pathlib.Path(sys.argv[1]))
