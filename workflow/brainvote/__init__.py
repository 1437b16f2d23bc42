"""From a cohort's brain MRI to whether it tells patients from controls."""
