site_name: dpkfc
site_description: Differentially private deep learning with data-free Kronecker preconditioning
use_directory_urls: false  # so that the built pages open from the disk too

theme:
  name: readthedocs
  highlightjs: false  # it would load from the network; Pygments highlights at build time

nav:
  - index.md
  - install.md
  - Tutorials:
      - tutorial-sweep.md
      - tutorial-table.md
      - tutorial-loop.md
  - How to set up a run:
      - configuration.md
      - gpus.md
      - transfer.md
  - How to use your own data:
      - tables.md
      - own-data.md
      - scans.md
      - language.md
      - users.md
      - federated.md
  - How to share a result:
      - shipping.md
      - sign-off.md
      - ledger.md
  - How to get statistics:
      - posterior.md
      - synthetic.md
      - curves.md
  - How to run experiments:
      - sweeps.md
      - tuning.md
      - reports.md
      - audits.md
  - How to write code:
      - python.md
      - opacus.md
      - trainer.md
      - extending.md
  - Explanations:
      - privacy.md
      - mechanisms.md
      - methods.md
      - auto.md
      - engine.md
      - architecture.md
  - Measurements:
      - choosing.md
      - results.md
      - paper.md
  - Reference:
      - keys.md
      - hydra.md
      - data.md
      - runs.md
      - reference.md

hooks:
  - docs/hooks/keys.py
exclude_docs: /hooks/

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
