"""What code leaves in pytest that a fork cannot copy: threads, connections, pipes and open files."""
