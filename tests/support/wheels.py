"""Wheels that stand in for torch's builds and for an engine."""

import zipfile


def wheel(folder, name, version, code=""):
    folder.mkdir(parents=True, exist_ok=True)
    hip, cuda = "rocm" in version, "cu" in version or "+" not in version
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}.py", f"__version__ = {version!r}\nclass version: hip, cuda = {hip}, {cuda}\n{code}")
        info = f"{name}-{version}.dist-info"
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")
