# serve run deploy/ray-serve.yaml
http_options:
  host: 127.0.0.1 # before widening this, set API_KEY, and `hostname: 0.0.0.0` in `args`
  port: 8080
applications:
  - name: tokenmill
    import_path: tokenmill.ray_serve:build
    args: {} # any setting, such as `model_id`; the environment's variables apply too
    deployments:
      - name: tokenmill
        max_ongoing_requests: 128 # MAX_CONCURRENT_REQUESTS
        graceful_shutdown_timeout_s: 30
        health_check_period_s: 5
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 16
        ray_actor_options:
          num_cpus: 2 # also sets THREADS
          # num_gpus: 1
          # resources: {neuron_cores: 2}
