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
  - Tutorial: tutorial.md
  - From data to answers:
      - Data: data.md
      - Sensor logs: logs.md
      - Time to an event: survival.md
      - Pretrained models and text: pretrained.md
      - Decisions: decisions.md
      - New patients, new sites and next month: new-rows.md
      - Is it safe at our site?: validation.md
      - Tables for a paper: paper.md
      - Export: export.md
      - Monitoring: monitoring.md
  - Real sites:
      - Set up real sites: deployment.md
      - Run a site: site.md
      - Services, upgrades and repairs: reference/operations.md
      - Threat model: threat-model.md
      - Secure aggregation: secure-aggregation.md
      - Privacy: privacy.md
  - Your own ideas:
      - Python: python.md
      - scikit-learn: scikit-learn.md
      - Attacks: attacks.md
      - Traffic: traffic.md
  - Reference:
      - Glossary: reference/glossary.md
      - Commands: reference/commands.md
      - Settings: reference/settings.md
      - API: reference/api.md
      - Files: reference/files.md
      - The ONNX file: reference/onnx.md
      - Older formats: reference/older-formats.md
      - How data is read: reference/reading.md
      - Methods and figures: reference/methods.md
      - Calibration: reference/calibration.md
      - Survival: reference/survival.md
      - The cohort table: reference/describe.md
      - Coefficients: reference/coefficients.md
      - Validation and the report: reference/validation.md
      - Drift checks: reference/monitoring.md
      - Rules of real sites: reference/sites.md
      - Masks and rosters: reference/masks.md
      - What sums and weights reveal: reference/disclosure.md
      - Privacy accounting: reference/privacy.md
      - Design and development: design.md
  - Measurements:
      - Results: reference/results.md
      - CIFAR-10: reference/cifar10.md
      - Performance: reference/performance.md
