"""The interactive dose viewer in a plan's report. Its page and scripts are the `viewer*` templates."""
