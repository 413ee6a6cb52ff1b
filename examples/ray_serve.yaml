# From the folder that holds models/:  serve run ray_serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: fusion
    import_path: fusion_backend.serving.ray:build
    args:
      path: models  # on a cluster, an absolute path that every node has
      max_batch: 64
    deployments:
      - name: fusion
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1  # also the threads of a call
        logging_config:
          enable_access_log: false
