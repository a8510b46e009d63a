# serve run deploy/ray-serve.yaml
http_options:
  host: 127.0.0.1 # before widening this, use both lines under `args`
  port: 8080
applications:
  - name: tokenmill
    import_path: tokenmill.ray_serve:build
    # Any setting, such as `model_id`. Replicas also read the variables of their node's `ray start`.
    # The memory backend needs API_KEY among those, or else `allow_unauthenticated: true`.
    args: {}
    # args:
    #   hostname: 0.0.0.0
    #   required_variables: [API_KEY] # a replica without them does not start
    deployments:
      - name: tokenmill
        max_ongoing_requests: 160 # above MAX_CONCURRENT_REQUESTS, so that overload gets a 429
        max_queued_requests: 128 # while no replica has room; beyond it, Ray answers 503
        graceful_shutdown_timeout_s: 30
        health_check_period_s: 5
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 16 # on Neuron, under MAX_BATCH_SIZE
        ray_actor_options:
          num_cpus: 2 # also sets THREADS
          # num_gpus: 1
          # resources: {neuron_cores: 2}
