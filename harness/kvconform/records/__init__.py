"""Run records, which store what a run measured, and the rules that compare two runs."""
