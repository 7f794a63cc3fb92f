"""From the files of Brevitas' own vLLM export to format 1, without Brevitas."""
