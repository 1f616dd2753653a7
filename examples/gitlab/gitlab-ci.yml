gpu-tests:
  image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel
  tags: [gpu]
  variables:
    GIT_SUBMODULE_STRATEGY: normal
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - pip install -r requirements.txt ./third_party/pytest-gpucompat
    - pytest --gpucompat --gpucompat-device=cuda -x --gpucompat-report=gpucompat.html --junitxml=junit.xml
  artifacts:
    when: always
    expose_as: GPU stack report
    paths: [gpucompat.html]
    reports:
      junit: junit.xml
