"""Seeds, devices, resumable jobs and settings: what every other part runs on."""
