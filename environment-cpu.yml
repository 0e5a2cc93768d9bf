# For a machine with no NVIDIA card. From the root of the checkout:
#   conda env create -f environment-cpu.yml
name: mira-cpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pytorch>=2.11=cpu_generic*  # with OpenBLAS, which is far smaller than MKL
  - torchvision=*=cpu*  # PyPI's would bring its own PyTorch, with CUDA
  - pip:
      - --editable .
