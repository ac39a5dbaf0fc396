"""`teco reflect`, `teco learn` and `teco experiment`."""
