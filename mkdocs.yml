site_name: feduq
site_description: Uncertainty estimation in federated deep learning
use_directory_urls: false  # so that site/index.html works without a server

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from the network
  navigation_depth: 2

extra_css:
  - style.css

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Glossary: glossary.md
  - Guides:
      - Data: data.md
      - Decisions: decisions.md
      - Is it safe at our site?: validation.md
      - Pretrained models and text: pretrained.md
      - Python: python.md
      - scikit-learn: scikit-learn.md
      - Export: export.md
      - Monitoring: monitoring.md
      - Real sites: deployment.md
      - Secure aggregation: secure-aggregation.md
      - Privacy: privacy.md
      - Attacks: attacks.md
      - Traffic: traffic.md
  - Reference:
      - Methods and figures: methods.md
      - Commands and files: files.md
      - Settings: settings.md
      - API reference: api.md
  - Measurements:
      - Results: results.md
      - CIFAR-10: cifar10.md
      - Performance: performance.md
  - Development:
      - Design and development: design.md
