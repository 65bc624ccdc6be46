site_name: dpkfc
site_description: Differentially private deep learning with data-free Kronecker preconditioning
use_directory_urls: false  # so that the built pages open from the disk too

theme:
  name: readthedocs
  highlightjs: false  # it would load from the network; Pygments highlights at build time

nav:
  - index.md
  - install.md
  - Training:
      - configuration.md
      - hydra.md
      - methods.md
      - choosing.md
      - data.md
      - tables.md
      - own-data.md
      - shipping.md
      - transfer.md
      - generation.md
  - Privacy:
      - privacy.md
      - sign-off.md
      - ledger.md
      - mechanisms.md
      - audits.md
  - People and sites:
      - users.md
      - federated.md
  - Statistics:
      - posterior.md
      - synthetic.md
      - curves.md
  - Experiments:
      - runs.md
      - sweeps.md
      - gpus.md
      - auto.md
      - tuning.md
      - reports.md
  - Measurements:
      - results.md
      - paper.md
  - Programming:
      - python.md
      - opacus.md
      - trainer.md
      - extending.md
      - engine.md
      - architecture.md
      - reference.md

validation:  # with --strict, each warning fails the build
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
