"""funcgrad on released libraries, run by `make field`. Nothing is downloaded or reported.

The libraries read these variables when they are imported, so they are set before any of them is.
Their settings go to a temporary folder, and the user's own stay as they are.
"""

import os
from tempfile import TemporaryDirectory

_SETTINGS = TemporaryDirectory()
os.environ.update(
    DS_ACCELERATOR="cpu",
    HF_HUB_OFFLINE="1",
    KERAS_BACKEND="torch",
    KERAS_HOME=_SETTINGS.name,
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=_SETTINGS.name,
    YOLO_OFFLINE="true",
)
