"""Print docs/causes.md from the catalogue: python docs/generate_causes.py > docs/causes.md"""

from pytest_gpucompat.diagnosis.text.signatures import catalogue

EXAMPLES = 3

print("# Causes\n")
print("Generated from the catalogue by `python docs/generate_causes.py > docs/causes.md`.")
print("[Diagnosis](diagnosis.md) explains how a failure comes to one of these.")
for cause in catalogue().values():
    decisive = [each.phrase.text for each in cause.signatures if each.confidence != "possible"]
    ambiguous = [each.phrase.text for each in cause.signatures if each.confidence == "possible"]
    fields = {
        "Blame": cause.blame,
        "Fix": cause.fix,
        "Shown by": ", ".join(f"`{text}`" for text in decisive[:EXAMPLES])
        + f" and {len(decisive) - EXAMPLES} more" * (len(decisive) > EXAMPLES),
        "A candidate for": ", ".join(f"`{text}`" for text in ambiguous[:EXAMPLES])
        + f" and {len(ambiguous) - EXAMPLES} more" * (len(ambiguous) > EXAMPLES),
        "Confirmed by": ", ".join(f"`{fact}`" for fact in cause.confirmed_by),
        "Ruled out by": ", ".join(f"`{fact}`" for fact in cause.ruled_out_by),
        "To tell": cause.test,
        "Source": cause.source,
    }
    print(f"\n## {cause.id}\n\n{cause.meaning}\n")
    print("\n".join(f"- **{label}:** {text}" for label, text in fields.items() if text))
