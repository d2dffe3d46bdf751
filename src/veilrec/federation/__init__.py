"""What the parties of a deployment share: the federation file, the enrolment and their own folders."""
