"""The models that benchmarks and tests run, each with example inputs.

    from benchmarks.models import MODELS

    resnet = MODELS["resnet18"]
    compiled = tw.compile(resnet.path(), inputs=resnet.inputs(), consts=resnet.consts)

`python -m benchmarks.models` builds the files and prints where they are.
"""

from benchmarks.models.catalogue import GROUPS, MODELS, Model, select
from benchmarks.models.storage import Unavailable

__all__ = ["GROUPS", "MODELS", "Model", "Unavailable", "select"]
