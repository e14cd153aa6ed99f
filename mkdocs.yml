site_name: jaxhmm
site_dir: output/site
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
nav:
  - Getting started: index.md
  - Models:
      - models.md
      - distributions.md
      - parameters.md
      - data.md
  - Fitting:
      - fitting.md
      - results.md
      - checking.md
      - prediction.md
      - plots.md
      - saving.md
      - bayes.md
  - Extensions:
      - extensions.md
      - smooths.md
      - autoregression.md
  - Ecology:
      - ecology-capture.md
      - ecology-movement.md
      - ecology-populations.md
      - ecology-demography.md
      - ecology-communities.md
      - ecology-ecosystems.md
  - Machine learning:
      - kernels.md
      - networks.md
      - operators.md
      - devices.md
      - migrating.md
  - Reference:
      - api.md
      - limits.md
      - performance.md
      - algorithms.md
      - contributing.md
