"""The expected errors, by variance summation over the reference. Nothing here simulates."""
