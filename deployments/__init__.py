"""The Prefect server, and the deployments that run sessions on demand and nightly."""
