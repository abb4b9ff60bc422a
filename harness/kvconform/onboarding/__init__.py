"""`init`: from a team's deployment file and its log to a first folder of cases."""
