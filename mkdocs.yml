site_name: backtrail
site_description: Turn logged decisions into a better policy, with honest evidence that it is better.
use_directory_urls: false  # so that the built site also opens from a folder

theme:
  name: material
  font: false
  icon:
    logo: material/sign-direction
  palette:
    primary: blue grey
  features: [navigation.tabs, navigation.indexes, navigation.footer, content.code.copy]
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/docs/public_api.py:PublicAPI]
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-policy.md
      - tutorials/ab-test.md
      - tutorials/nightly.md
      - tutorials/catalogue.md
      - tutorials/offline-rl.md
  - How-to:
      - Logs:
          - how-to/prepare-a-log.md
          - how-to/join-outcomes.md
          - how-to/databases.md
          - how-to/large-logs.md
      - Evidence:
          - how-to/evaluate.md
          - how-to/explain.md
          - how-to/limits.md
      - Deployment:
          - how-to/act.md
          - how-to/export.md
          - how-to/serve.md
          - how-to/operate-a-project.md
          - how-to/project-code.md
      - Reinforcement learning:
          - how-to/train-networks.md
          - how-to/rollouts.md
          - how-to/collect.md
          - how-to/fine-tune.md
          - how-to/batches.md
          - how-to/clusters.md
          - how-to/extend.md
      - Moving:
          - how-to/migrate.md
          - how-to/upgrade.md
  - Explanation:
      - explanation/from-ab-tests.md
      - explanation/verdict.md
      - explanation/exploration.md
      - explanation/training.md
      - explanation/catalogues.md
      - explanation/audit.md
      - explanation/promotion.md
      - explanation/networks.md
      - explanation/statistics.md
      - explanation/architecture.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/options.md
      - reference/algorithms.md
      - reference/logs.md
      - reference/formats.md
      - reference/policies.md
      - reference/projects.md
      - reference/http.md
      - reference/json.md
      - reference/compatibility.md
      - Python:
          - reference/python/core.md
          - reference/python/logs.md
          - reference/python/deployment.md
          - reference/python/rl.md
          - reference/python/extending.md
          - reference/python/models.md
          - reference/python/demo.md
  - Benchmarks: benchmarks.md
