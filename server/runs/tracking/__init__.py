"""Copy a run's report to TensorBoard or MLflow, as the run goes."""
