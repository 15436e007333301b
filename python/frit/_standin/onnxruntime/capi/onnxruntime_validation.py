"""In onnxruntime, a check of the operating system."""


def check_distro_info() -> None:
    """Does nothing: wherever Frit imports, it runs."""
