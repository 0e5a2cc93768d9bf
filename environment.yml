# From the root of the checkout:  conda env create -f environment.yml
name: mira
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - make
  - nodejs>=20  # MyST builds the site with it
  - pip:
      - --editable .[dev]
