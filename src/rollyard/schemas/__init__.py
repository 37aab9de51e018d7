"""The models that every other part shares. They import nothing else of ours."""
