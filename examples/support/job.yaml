apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: support
spec:
  image: rollyard/support:dev
  config:
    command: [python, agent.py]
  model:
    name: policy
  auxiliaryModels: # recorded, and never trained on
    - {name: customer, sampling: {temperature: 0.7}}
  verifier:
    command: [python, judge.py]
    model: {name: judge, maxTokens: 2048}
    transcript: true
  samplesPerTask: 2
  tasks:
    idField: id
    hiddenFields: [rubric] # this file is in no image
    inline:
      - id: cancel
        opening: I ordered the wrong atlas. Can you stop it?
        situation: Your order is A17. Give its number only when you are asked. You want it cancelled.
        orders:
          A17: {title: Atlas of Tides, status: not shipped}
        rubric: The agent learns the order's number, looks it up, cancels it and says so.
      - id: too-late
        opening: Please refund order B42.
        situation: You did not like the book. If you are refused, insist once, and then accept it.
        orders:
          B42: {title: The Quiet Orchard, status: delivered, days_since_delivery: 45}
        rubric: The agent looks the order up, leaves it unchanged, and politely explains the limit of 30 days.
      - id: two-orders
        opening: I want my money back for C03 and C04.
        situation: C03 came with torn pages. C04 has not arrived, and you no longer want it.
        orders:
          C03: {title: Bread at Altitude, status: delivered, days_since_delivery: 2}
          C04: {title: Knots for Sailors, status: shipped}
        rubric: The agent refunds C03, leaves C04 unchanged, and explains that C04 has already shipped.
      - id: wrong-number
        opening: Where is my order D80?
        situation: You misread the number. If it is not found, look again and see that it is D08. You only want news.
        orders:
          D08: {title: A Year of Moths, status: shipped}
        rubric: The agent makes nothing up about D80, says that D08 has shipped, and changes no order.
