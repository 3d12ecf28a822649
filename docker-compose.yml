# With a GPU:  docker compose up
# Without:     docker compose up cpu
x-service: &service
  ports:
    - "127.0.0.1:${GRADSERVE_PORT:-8000}:8000"
  volumes:
    - kernel-cache:/var/cache/gradserve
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
