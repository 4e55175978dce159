site_name: newtonjax
theme: readthedocs
nav:
  - Guide: index.md
  - Batches: batches.md
  - Curve fitting: curve-fitting.md
  - Regression and inference: inference.md
  - Grouped regression: grouped-regression.md
  - Association scans: association-scans.md
  - Figures: figures.md
  - Statuses: statuses.md
  - Method: method.md
  - Backends: backends.md
  - Precision and limits: limits.md
  - Benchmarks: benchmarks.md
  - Migration: migration.md
  - API: api.md
  - Architecture: architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options:
              warn_missing_types: false
validation:
  anchors: warn
