# With a GPU:  docker compose up
# Without:     docker compose up cpu
x-service: &service
  ports:
    - "127.0.0.1:${GRADSERVE_PORT:-8000}:8000"
  environment:
    GRADSERVE_API_KEYS: ${GRADSERVE_API_KEYS:-}
    GRADSERVE_OWNER_KEYS: ${GRADSERVE_OWNER_KEYS:-}
    # Safe only while the port above is published on loopback alone.
    GRADSERVE_ALLOW_NO_KEYS: "true"
  # Longer than the service takes to drain.
  stop_grace_period: 25s
  volumes:
    - kernel-cache:/var/cache/gradserve
    - named-tensors:/var/lib/gradserve
  restart: unless-stopped

services:
  gpu:
    <<: *service
    build:
      context: .
      target: cuda
      args:
        CUDA: ${CUDA:-cuda13}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  cpu:
    <<: *service
    profiles: [cpu]
    build:
      context: .
      target: cpu

volumes:
  kernel-cache:
  named-tensors:
