apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: coding
spec:
  config:
    command: [python, /app/agent.py]
    artifacts: [patch.diff]
    onFailure: Verify # an episode that crashes or runs out of time is scored on its patch so far
  verifier: # a new pod of the row's image, so it starts from the untouched repository
    command: [python, /app/verify.py]
  parallelism: 4
  model:
    name: policy
  tasks:
    idField: id
    imageField: image
    hiddenFields: [tests] # this file is in no image
    inline:
      - id: intervals
        image: rollyard/coding-intervals:dev
        issue: "intervals.covered([(0, 10), (2, 3)]) gives 3. The first interval alone covers 10."
        tests: |
          import unittest
          from intervals import covered, merge

          class Tests(unittest.TestCase):
              def test_nested(self):
                  self.assertEqual(merge([(1, 9), (2, 4), (6, 7)]), [(1, 9)])
                  self.assertEqual(covered([(5, 6), (0, 20)]), 20)

              def test_overlapping(self):
                  self.assertEqual(merge([(3, 8), (1, 4), (8, 9)]), [(1, 9)])

              def test_apart(self):
                  self.assertEqual(merge([(5, 6), (1, 2)]), [(1, 2), (5, 6)])
      - id: durations
        image: rollyard/coding-durations:dev
        issue: "durations.parse('250ms') raises ValueError, though milliseconds are among the units."
        tests: |
          import unittest
          from durations import parse

          class Tests(unittest.TestCase):
              def test_milliseconds(self):
                  self.assertAlmostEqual(parse("1m2s500ms"), 62.5)

              def test_larger_units(self):
                  self.assertEqual(parse("1h30m5s"), 5405)

              def test_nonsense(self):
                  for text in ["", "5", "3x", "1mss"]:
                      self.assertRaises(ValueError, parse, text)
      - id: cache
        image: rollyard/coding-cache:dev
        issue: "A full Cache forgets a key that I read a moment ago, and keeps one that I have not used since."
        tests: |
          import unittest
          from cache import Cache

          class Tests(unittest.TestCase):
              def setUp(self):
                  self.cache = Cache(2)
                  self.cache.put("a", 1)
                  self.cache.put("b", 2)

              def test_reading_keeps_a_key(self):
                  self.cache.get("a")
                  self.cache.put("c", 3)
                  self.assertEqual([self.cache.get(key) for key in "abc"], [1, None, 3])

              def test_writing_keeps_a_key(self):
                  self.cache.put("a", 4)
                  self.cache.put("c", 3)
                  self.assertEqual([self.cache.get(key) for key in "abc"], [4, None, 3])

              def test_a_miss_changes_nothing(self):
                  self.assertEqual([self.cache.get(key, 0) for key in "zab"], [0, 1, 2])
