instance_class:
  module: jobtape.dagster
  class: JobtapeInstance

compute_logs:
  module: jobtape.dagster
  class: JobtapeComputeLogManager
  config:
    # store: s3://bucket/logs
    keep: 256M

telemetry:
  enabled: false
