site_name: ppl_vae
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme: { name: readthedocs, highlightjs: false }
validation: { links: { anchors: warn }, nav: { omitted_files: warn } }
nav:
  - README.md
  - docs/declaring.md
  - docs/families.md
  - docs/programs.md
  - docs/data.md
  - docs/tables.md
  - docs/training.md
  - docs/long-runs.md
  - docs/objectives.md
  - docs/diagnosis.md
  - docs/performance.md
  - docs/likelihoods.md
  - docs/checkpoints.md
  - docs/architecture.md
  - docs/api.md
  - CHANGELOG.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
