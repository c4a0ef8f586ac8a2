# The solver takes the CUDA builds of Detectron2 and PyTorch where it finds an NVIDIA driver.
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
