# On a machine with a GPU, use `make env`. Where Detectron2 has no CUDA build for this Python, conda
# installs PyTorch without CUDA, and `make env` takes PyTorch from PyPI instead.
name: adapt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.13,<3.15 # the newest that Detectron2 is built for; onnxruntime has no build for 3.15
  - detectron2=0.6
  - pytorch>=2.9
  - pip
  - pip:
      - -e .[dev]
