"""`python -m tests.benchmarks.simulated_methods GPU`: loads each row of other methods' formats.

vLLM's platform, registries and loaders are real, and the GPU is absent. The last line of the output
is JSON, which has the class of the error of each row, or null if it loaded.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import prepare_vllm
from tests.support.simulated.gpus import GPUS, simulate


def error_of(layer, kernel):
    try:
        layer.load(None if kernel == layer.chosen else kernel)
    except Exception as error:
        print(f"{kernel}: {str(error)[:300]}")
        return type(error).__name__
    return None


def main():
    with tempfile.TemporaryDirectory() as folder:
        simulate(GPUS[sys.argv[1]], Path(folder))
        prepare_vllm()
        from benchmarks.methods import REGISTRIES, MethodLayer

        layers = {scheme: MethodLayer(scheme, 256, 256) for scheme in REGISTRIES}
        errors = {k: {x: error_of(own, x) for x in own.kernels()} for k, own in layers.items()}
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
