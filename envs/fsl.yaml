# The jobs that call FSL. FSL is not on conda-forge: install it yourself, under its own licence,
# and set FSLDIR. The jobs call the programs in $FSLDIR/bin, which need nothing from this file.
channels:
  - conda-forge
# The workflow links its own copy of brainvote here, in the study's folder.
variables:
  PYTHONPATH: .snakemake/brainvote/package
dependencies:
  - python=3.11.17
  - pip=26.2.1
  - pip:
      - attrs==26.2.0
      - certifi==2026.10.19.post1
      - charset-normalizer==3.5.3
      - cloudpickle==3.1.3
      - contourpy==1.3.3
      - cycler==0.12.1
      - fonttools==4.69.1
      - formulaic==1.2.2
      - idna==3.22
      - importlib-resources==7.1.0
      - interface-meta==2.0.1
      - isal==1.9.1
      - jinja2==3.1.6
      - joblib==1.6.0
      - jsonschema==4.26.0
      - jsonschema-specifications==2025.9.1
      - kiwisolver==1.5.1
      - llvmlite==0.50.0
      - markupsafe==3.0.4
      - matplotlib==3.11.2
      - narwhals==2.31.0
      - nibabel==5.5.0
      - nilearn==0.13.1
      - numba==0.68.1
      - numpy==2.4.6
      - packaging==25.0
      - pandas==3.1.2
      - patsy==1.0.3
      - picsl-greedy==1.4.0.3
      - pillow==13.1.0
      - pyparsing==3.3.4
      - python-calamine==0.12.0
      - python-dateutil==4.0.0
      - pyyaml==6.0.5
      - referencing==0.37.0
      - requests==2.34.2
      - rpds-py==2026.9.1
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - simpleitk==2.6.0
      - statsmodels==0.15.0
      - threadpoolctl==3.8.0
      - typing-extensions==4.16.0
      - tzdata==2026.6
      - urllib3==2.8.1
      - wrapt==2.5.2
