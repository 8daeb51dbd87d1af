services:
  serving:
    image: tensorflow/serving:${SERVING_VERSION:-2.20.0}
    command:
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=30
      - --rest_api_timeout_in_ms=300000 # So that the client's timeout is the one that counts.
      - --enable_batching=true
      - --batching_parameters_file=/models/batching.config
    # The server asks for no password, so only this machine may reach it.
    ports:
      - 127.0.0.1:8500:8500 # gRPC
      - 127.0.0.1:8501:8501 # REST
    volumes:
      - .:/models:ro
    restart: unless-stopped
